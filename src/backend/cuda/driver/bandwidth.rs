//! The speed of a card's memory, as its maker states it.

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use super::card::Card;
use super::status::call;

impl Card {
    /// The bytes that its memory can move in a second, if the driver says.
    pub fn bandwidth(&self) -> Option<f64> {
        let attribute = |which| {
            let mut value = 0;
            call!(cuDeviceGetAttribute(&mut value, which, self.handle)).ok().map(|()| f64::from(value))
        };
        let kilohertz = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?;
        let bits = attribute(Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?;
        // The bus moves data on both edges of the clock.
        Some(2.0 * kilohertz * 1e3 * bits / 8.0).filter(|&bytes| bytes > 0.0)
    }
}
