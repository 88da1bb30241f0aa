"""What all apps do alike with data: download it, fingerprint it and order it."""
