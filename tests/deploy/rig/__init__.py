"""What the deployment tests run on: a control plane, images, and a virtual machine."""
