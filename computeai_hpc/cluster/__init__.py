"""What a cluster is and has: its site's settings, its scheduler, its queue and its teams."""
