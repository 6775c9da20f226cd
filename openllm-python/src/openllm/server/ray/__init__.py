"""`start --replicas`: a front process holds the port and the guards, and Ray Serve routes to the replicas behind it."""
