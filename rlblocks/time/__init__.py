"""Steps in time: the windows around them, and joining them on read or on write."""
