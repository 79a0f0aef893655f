"""What training changes on a rank: knowing it, counting its updates, comparing, copying and resetting it."""
