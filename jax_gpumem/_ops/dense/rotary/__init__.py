"""A projection and the rotary embedding after it, as one kernel."""
