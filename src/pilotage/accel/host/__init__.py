"""The ``host`` back end: a thread for each core, in a child process, fed through shared memory."""
