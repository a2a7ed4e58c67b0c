//! Arrays against plain `ndarray`, and cases that similar systems got wrong.

mod cases;
mod properties;
