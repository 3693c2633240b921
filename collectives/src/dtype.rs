//! Element types.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! dtypes {
    ($($variant:ident $size:literal $name:literal $torch:literal $mlir:literal $xla:literal,)*) => {
        /// The type of a tensor's elements. A complex tensor travels as pairs of its real type.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub enum DType {
            $(#[doc = concat!("`torch.", $torch, "`")] $variant,)*
        }

        impl DType {
            /// Every element type.
            pub const ALL: &[DType] = &[$(Self::$variant),*];

            /// Bytes per element.
            pub const fn size(self) -> usize {
                match self { $(Self::$variant => $size),* }
            }

            /// The short name used in messages.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }

            /// PyTorch's name, without `torch.`.
            pub const fn torch_name(self) -> &'static str {
                match self { $(Self::$variant => $torch),* }
            }

            /// The value of XLA's `PrimitiveType`.
            pub const fn xla_code(self) -> u32 {
                match self { $(Self::$variant => $xla),* }
            }

            pub(crate) const fn mlir(self) -> &'static str {
                match self { $(Self::$variant => $mlir),* }
            }
        }
    };
}

dtypes! {
    Bool 1 "bool" "bool" "i1" 1,
    I8 1 "i8" "int8" "i8" 2,
    I16 2 "i16" "int16" "i16" 3,
    I32 4 "i32" "int32" "i32" 4,
    I64 8 "i64" "int64" "i64" 5,
    U8 1 "u8" "uint8" "ui8" 6,
    U16 2 "u16" "uint16" "ui16" 7,
    U32 4 "u32" "uint32" "ui32" 8,
    U64 8 "u64" "uint64" "ui64" 9,
    F16 2 "f16" "float16" "f16" 10,
    BF16 2 "bf16" "bfloat16" "bf16" 16,
    F32 4 "f32" "float32" "f32" 11,
    F64 8 "f64" "float64" "f64" 12,
    F8E4M3Fn 1 "f8e4m3fn" "float8_e4m3fn" "f8E4M3FN" 20,
    F8E5M2 1 "f8e5m2" "float8_e5m2" "f8E5M2" 19,
    F8E4M3Fnuz 1 "f8e4m3fnuz" "float8_e4m3fnuz" "f8E4M3FNUZ" 25,
    F8E5M2Fnuz 1 "f8e5m2fnuz" "float8_e5m2fnuz" "f8E5M2FNUZ" 24,
    F8E8M0Fnu 1 "f8e8m0fnu" "float8_e8m0fnu" "f8E8M0FNU" 33,
}

impl DType {
    /// Whether this is a signed or unsigned integer. `Bool` is not.
    pub const fn is_integer(self) -> bool {
        use DType::*;
        matches!(self, I8 | I16 | I32 | I64 | U8 | U16 | U32 | U64)
    }

    /// Whether this is a floating-point type of any width.
    pub const fn is_float(self) -> bool {
        !self.is_integer() && !matches!(self, Self::Bool)
    }

    /// Whether this is one of the 8-bit floating-point types.
    pub const fn is_fp8(self) -> bool {
        self.is_float() && self.size() == 1
    }

    /// The unsigned integer of the same width.
    pub(crate) const fn bits(self) -> DType {
        match self.size() {
            1 => Self::U8,
            2 => Self::U16,
            4 => Self::U32,
            _ => Self::U64,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
