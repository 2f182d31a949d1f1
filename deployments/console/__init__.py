"""The console's static files, which the ingress serves at /ui."""
