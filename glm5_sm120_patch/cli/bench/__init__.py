"""What `bench` measures, against whom, and how."""
