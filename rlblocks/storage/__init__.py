"""Where values lie, and how values from outside are checked on their way there."""
