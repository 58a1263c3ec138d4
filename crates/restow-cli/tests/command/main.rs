//! The command as a user runs it: one test program, since each takes long to link.

mod browser;
mod browser_places;
mod chromium;
mod devices;
mod files;
mod packing;
mod pytorch;
mod replay;
mod reports;
mod spilling;
mod support;
