//! The native half of the sandbank Python package.
