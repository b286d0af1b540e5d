"""The shell around the binder: the thread, links, jobs and files behind a session."""
