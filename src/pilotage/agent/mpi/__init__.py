"""MPI tasks: functions in warm worlds, and programs.

::

    agent ─► conductor ─► launcher ─┬─► keeper ─► rank 0   takes batches from the agent
             (or a runner, for      ├─► keeper ─► rank 1   takes them from rank 0, through MPI
              a program)            └─► ...                on this node or another

A rank that fails cannot say so through MPI, since the others may be stuck in a collective. It says
so on its standard error, which every launcher carries back from every node (``reports``).
"""
