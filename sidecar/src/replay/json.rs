//! JSON as Python writes it. `NaN`, `Infinity` and `-Infinity` are read as strings of those names.

use jiter::serde::{Error, JiterDeserializer};
use serde::de::DeserializeOwned;

pub(crate) fn parse<T: DeserializeOwned>(text: &str) -> Result<T, Error> {
    let mut json = JiterDeserializer::new(text.as_bytes()).with_allow_inf_nan();
    let value = T::deserialize(&mut json)?;
    json.finish()?;
    Ok(value)
}
