//! `downstack-agent`, and the commands that use it.

mod configuration;
mod needs_guest;
mod needs_root;
