"""Networks outside the race, each trained by jflaxit and by a bare PyTorch loop."""
