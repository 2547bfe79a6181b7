//! Work on folder trees through folder handles.
