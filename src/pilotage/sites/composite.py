"""A site made of others. A chooser puts them in order, and the first to accept takes the job."""

from collections.abc import Awaitable, Callable, Mapping

from pilotage.config.sites import Site
from pilotage.errors import SubmitError
from pilotage.sites.choosers import CHOOSERS


class CompositeDispatcher:
    """Only chooses: the member's own dispatcher writes, watches and cancels the job."""

    def __init__(self, site: Site) -> None:
        self._name = site.name
        self._chooser = CHOOSERS[site.chooser](site)

    async def submit(
        self, submit_to: Callable[[str], Awaitable[None]], queued: Mapping[str, int]
    ) -> None:
        """``queued`` says how many of the session's pilots wait at each site."""
        refusals = []
        for member in self._chooser.order(queued):
            try:
                return await submit_to(member)
            except SubmitError as refusal:
                refusals.append(f"{member}: {refusal}")
        raise SubmitError("\n".join((f"Every site of {self._name!r} refused the job.", *refusals)))
