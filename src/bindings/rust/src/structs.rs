/// Declares C structs, whose `Default` is their `_INIT` macro.
macro_rules! structs {
    ($($name:ident { $($field:ident: $type:ty,)* })*) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy, Debug)]
            pub struct $name {
                $(pub $field: $type,)*
            }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: every field is a number, a raw pointer or an optional function, or a struct of those.
                    let mut value: Self = unsafe { core::mem::zeroed() };
                    if [$(stringify!($field)),*][0] == "struct_size" {
                        let size = core::mem::size_of::<Self>() as u32;
                        // SAFETY: that first field is a u32.
                        unsafe { core::ptr::from_mut(&mut value).cast::<u32>().write(size) };
                    }
                    value
                }
            }
        )*

        /// Each struct's name and size, and its fields' names, offsets and sizes.
        #[doc(hidden)]
        #[allow(clippy::type_complexity)]
        pub const LAYOUTS: &[(&str, usize, &[(&str, usize, usize)])] = &[$((
            stringify!($name),
            core::mem::size_of::<$name>(),
            &[$((
                stringify!($field),
                core::mem::offset_of!($name, $field),
                core::mem::size_of::<$type>(),
            ),)*],
        ),)*];
    };
}
