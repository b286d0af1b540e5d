import codecs
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

import pilotage
from pilotage.config.settings import load_settings
from pilotage.config.sites import Site
from pilotage.config.units import format_time, parse_size, parse_time, parse_walltime
from pilotage.sites.addresses import hosts_for

TOML = """\
version = 1
[sites.hpc]   # Zürich
dispatcher = "Slurm"
account = 1234
setup = "module load mpich"
start_timeout = "2h"
[[pilots]]
site = "hpc"
memory = "4 GiB"
walltime = 01:30:00
idle_timeout = "never"
"""


@pytest.mark.parametrize(
    "data",
    [
        TOML.encode(),
        codecs.BOM_UTF8 + TOML.replace("\n", "\r\n").encode(),
        TOML.replace("\n", "\r\n").encode("utf-16"),
    ],
    ids=["plain", "notepad", "powershell"],
)
def test_a_file_is_read_however_it_was_saved(data, tmp_path):
    (tmp_path / "site.toml").write_bytes(data)
    settings = load_settings(tmp_path / "site.toml", search=False)
    site, spec = settings.sites["hpc"], settings.pilots[0].spec
    assert (site.account, site.setup, site.start_timeout) == ("1234", ("module load mpich",), 7200)
    assert (spec.memory, spec.walltime) == (4 << 30, 5400)


def test_an_invisible_mistake_is_shown(tmp_path):
    (tmp_path / "site.toml").write_text(TOML.replace("account = ", "account =\xa0"))
    with pytest.raises(pilotage.ConfigError, match=r"line 4.*account =\\xa01234"):
        load_settings(tmp_path / "site.toml", search=False)


def test_sizes_and_times_in_every_spelling():
    assert {parse_size(text) for text in ("4GB", "4 GiB", "4g", "4096M", " 4.0gb ")} == {4 << 30}
    spellings = "5400s", "1h30m", "01:30:00", "0-01:30:00", "90 min", timedelta(hours=1.5)
    assert {parse_walltime(time) for time in spellings} == {parse_time(5400)} == {5400}
    for ambiguous in 30, "30", "10:00":
        with pytest.raises(pilotage.ConfigError, match="ambiguous"):
            parse_walltime(ambiguous)


@given(st.integers(0, 10**7))
def test_a_time_reads_back_as_it_is_written(seconds):
    assert parse_time(format_time(seconds)) == seconds


def composite(**keys):
    return {"dispatcher": "composite", "sites": ["local", "allocation"]} | keys


@pytest.mark.parametrize(
    ("site", "words"),
    [
        ({"dispatcher": "slurm", "qeue": "a"}, "Unknown key 'qeue'. Did you mean 'queue'"),
        ({"dispatcher": "slrum"}, "Did you mean 'slurm'"),
        ({"queue": "a"}, "needs a dispatcher"),
        ({"dispatcher": "condor-g"}, "needs a grid_resource"),
        ({"dispatcher": "slurm", "file_servers": {"/a": "b"}}, "only for the dispatcher lsf"),
        ({"dispatcher": "lsf", "file_servers": {"sd1": "/a"}}, "not a full path"),
        ({"dispatcher": "lsf", "file_servers": {"/a": "b] x["}}, "not the name of an LSF resource"),
        ({"dispatcher": "lsf", "start_timeout": 0}, "longer than zero"),
        (composite(sites=[]), "needs members"),
        (composite(sites=["locl"]), "Did you mean 'local'"),
        (composite(sites=["s"]), "s > s"),
        (composite(weights=[1, 2]), "weights need chooser"),
        (composite(chooser="weighted", weights=[1]), "each of the 2 sites"),
        (composite(queue="a"), "Set it on each of its sites"),
    ],
)
def test_a_wrong_site_is_named_with_the_next_step(site, words):
    with pytest.raises(pilotage.ConfigError, match=f"sites: s.*{words}"):
        pilotage.Session({"sites": {"s": site}})


def test_the_driver_listens_on_loopback_unless_a_site_needs_more():
    assert hosts_for(Site("local", "local")) == ["127.0.0.1"]
    assert hosts_for(Site("s", "slurm", interface="127.0.0.9")) == ["127.0.0.9"]
    with pytest.raises(pilotage.ConfigError, match="no interface"):
        hosts_for(Site("s", "slurm", interface="0.0.0.0"))


def test_the_ray_site_needs_its_engine():
    with pilotage.Session({}) as session, pytest.raises(pilotage.ConfigError, match="engine"):
        session.submit_pilot("ray")
