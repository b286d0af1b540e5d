"""Which task goes to which pilot, and when. Events in, instructions out, the time passed in."""
