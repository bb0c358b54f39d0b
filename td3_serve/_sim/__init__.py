"""`td3 sim`: a rehearsal in MuJoCo."""
