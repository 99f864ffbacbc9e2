"""The library's own rules, by what the op is. ``install`` imports every module under here."""
