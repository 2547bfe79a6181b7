//! The HTTP front doors of Sandbank.
