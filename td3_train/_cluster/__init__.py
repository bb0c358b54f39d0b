"""Work on Ray. The modules in here import it, so call `require("ray")` first."""
