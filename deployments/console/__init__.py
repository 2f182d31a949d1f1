"""The console's pages, which the ingress serves at /ui as they are."""
