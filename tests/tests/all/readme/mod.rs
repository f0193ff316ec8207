//! The README's examples, as they are written.

mod needs_root;
