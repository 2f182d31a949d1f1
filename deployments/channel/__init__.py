"""The persistent connection between the ingress and a replica."""
