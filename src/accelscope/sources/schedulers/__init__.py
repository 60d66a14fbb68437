"""What Kubernetes and Slurm say of who was given which GPU."""
