"""What is gathered once there is a finding. Each source has a deadline, and says why when it fails."""
