"""Cases, and their judging against plain attention: for proofs, the check and the tests alike."""
