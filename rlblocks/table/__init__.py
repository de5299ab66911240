"""The table: rows, their ids and the priority columns, with one write path."""
