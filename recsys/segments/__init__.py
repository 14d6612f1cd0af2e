"""Co-clusters as customer segments: profiles, stability and continuity across runs."""
