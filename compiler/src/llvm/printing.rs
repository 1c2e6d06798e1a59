//! Calls of the driver's `vprintf` and `__assertfail`.

use inkwell::AddressSpace;
use inkwell::module::Linkage;
use inkwell::types::FunctionType;
use inkwell::values::{BasicMetadataValueEnum, BasicValueEnum, IntValue, PointerValue};

use super::emit::{Built, Emitter, GLOBAL};

/// What `vprintf` takes in one call.
const MOST_VALUES: u32 = 32;

impl<'c> Emitter<'c, '_> {
    pub(super) fn room_for_values(&self) -> Built<PointerValue<'c>> {
        self.builder.build_alloca(self.context.f64_type().array_type(MOST_VALUES), "")
    }

    /// As in C, floats travel as f64, and each value is aligned to its size.
    pub(super) fn print(&self, format: u32, floats: u32, args: &[IntValue<'c>]) -> Built<()> {
        let (b, (integers, floats)) = (&self.builder, args.split_at(args.len() - floats as usize));
        let mut values = Vec::from_iter(integers.iter().map(|&word| BasicValueEnum::from(word)));
        for &word in floats {
            let single = b.build_bit_cast(word, self.context.f32_type(), "")?.into_float_value();
            values.push(b.build_float_ext(single, self.context.f64_type(), "")?.into());
        }
        let record = self.context.struct_type(&Vec::from_iter(values.iter().map(BasicValueEnum::get_type)), false);
        let room = self.printed.expect("a kernel that prints has room for the values");
        for (index, value) in (0..).zip(values) {
            b.build_store(b.build_struct_gep(record, room, index, "")?, value)?;
        }
        let signature = self.context.i32_type().fn_type(&[room.get_type().into(); 2], false);
        self.call_driver("vprintf", signature, &[self.text(format)?.into(), room.into()])
    }

    pub(super) fn fail(&self, [message, file, kernel]: [u32; 3], line: u32) -> Built<()> {
        let [message, file, kernel] = [self.text(message)?, self.text(file)?, self.text(kernel)?];
        let char_bytes = self.context.i64_type().const_int(1, false);
        let args: [BasicValueEnum; 5] =
            [message.into(), file.into(), self.word(line).into(), kernel.into(), char_bytes.into()];
        let signature = self.context.void_type().fn_type(&args.map(|arg| arg.get_type().into()), false);
        self.call_driver("__assertfail", signature, &args.map(Into::into))
    }

    fn call_driver(&self, name: &str, signature: FunctionType<'c>, args: &[BasicMetadataValueEnum<'c>]) -> Built<()> {
        let function =
            self.module.get_function(name).unwrap_or_else(|| self.module.add_function(name, signature, None));
        self.builder.build_call(function, args, "").map(drop)
    }

    /// The PTX holds it as numbers, so no text can change the code.
    fn text(&self, number: u32) -> Built<PointerValue<'c>> {
        let name = format!("text_{number}");
        let global = self.module.get_global(&name).unwrap_or_else(|| {
            let bytes = self.context.const_string(self.texts[number as usize].as_bytes(), true);
            let global = self.module.add_global(bytes.get_type(), Some(GLOBAL.into()), &name);
            global.set_linkage(Linkage::Internal);
            global.set_constant(true);
            global.set_initializer(&bytes);
            global
        });
        self.builder.build_address_space_cast(
            global.as_pointer_value(),
            self.context.ptr_type(AddressSpace::default()),
            "",
        )
    }
}
