"""Sample counts, moments, standardization and spectra, for one problem or a stack of them."""
