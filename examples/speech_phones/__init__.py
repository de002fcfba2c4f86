"""From audio to an explained intelligibility score, after Abderrazek et al. (2022, 2024)."""
