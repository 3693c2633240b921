//! Named values: the options of a client, and the attributes of a device.

use crate::plugin::text;
use crate::{raw_slice, sys};

/// The value of an option or an attribute.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    /// A string.
    Text(String),
    /// An integer.
    Int(i64),
    /// A list of integers.
    Ints(Vec<i64>),
    /// A float.
    Float(f32),
    /// A switch.
    Bool(bool),
}

impl Value {
    /// The C form, which points into `self` and `name`.
    pub fn to_raw(&self, name: &str) -> sys::PJRT_NamedValue {
        let mut raw = sys::PJRT_NamedValue::new();
        (raw.name, raw.name_size) = (name.as_ptr().cast(), name.len());
        let slot = &mut raw.__bindgen_anon_1;
        (raw.type_, raw.value_size) = match self {
            Self::Text(value) => {
                slot.string_value = value.as_ptr().cast();
                (sys::PJRT_NamedValue_Type_PJRT_NamedValue_kString, value.len())
            }
            Self::Int(value) => {
                slot.int64_value = *value;
                (sys::PJRT_NamedValue_Type_PJRT_NamedValue_kInt64, 1)
            }
            Self::Ints(values) => {
                slot.int64_array_value = values.as_ptr();
                (sys::PJRT_NamedValue_Type_PJRT_NamedValue_kInt64List, values.len())
            }
            Self::Float(value) => {
                slot.float_value = *value;
                (sys::PJRT_NamedValue_Type_PJRT_NamedValue_kFloat, 1)
            }
            Self::Bool(value) => {
                slot.bool_value = *value;
                (sys::PJRT_NamedValue_Type_PJRT_NamedValue_kBool, 1)
            }
        };
        raw
    }

    /// # Safety
    /// `raw` must be as a plugin filled it in.
    pub(crate) unsafe fn from_raw(raw: &sys::PJRT_NamedValue) -> Option<(String, Self)> {
        let slot = raw.__bindgen_anon_1;
        // SAFETY: the tag says which member of the union is set.
        unsafe {
            let value = match raw.type_ {
                sys::PJRT_NamedValue_Type_PJRT_NamedValue_kString => {
                    Self::Text(text(slot.string_value, raw.value_size))
                }
                sys::PJRT_NamedValue_Type_PJRT_NamedValue_kInt64 => Self::Int(slot.int64_value),
                sys::PJRT_NamedValue_Type_PJRT_NamedValue_kInt64List => {
                    Self::Ints(raw_slice(slot.int64_array_value, raw.value_size).to_vec())
                }
                sys::PJRT_NamedValue_Type_PJRT_NamedValue_kFloat => Self::Float(slot.float_value),
                sys::PJRT_NamedValue_Type_PJRT_NamedValue_kBool => Self::Bool(slot.bool_value),
                _ => return None,
            };
            Some((text(raw.name, raw.name_size), value))
        }
    }
}

pub(crate) fn to_raw(options: &[(&str, Value)]) -> Vec<sys::PJRT_NamedValue> {
    options.iter().map(|(name, value)| value.to_raw(name)).collect()
}
