"""What differs between clusters: profiles, the admin's policy, and discovered facts."""
