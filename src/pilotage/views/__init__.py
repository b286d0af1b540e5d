"""What people look at: notebook views, progress bars, status tables and the run report."""
