"""What every branch's evaluation shares."""
