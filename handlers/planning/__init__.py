"""Turns an archive into a plan. Planning runs in the server, and runs none of the model's code."""
