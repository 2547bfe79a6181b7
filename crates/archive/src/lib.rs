//! Packs folders into tar streams, and unpacks tar and zip archives safely.
