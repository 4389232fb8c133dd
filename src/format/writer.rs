//! Writes a GGUF file in one pass, so that no more than a tensor need be in memory.

use std::io::Write;

use anyhow::{Context, Result, ensure};
use gguf_rs::MetadataValueType as ValueType;

use super::TensorType;
use super::header::{DEFAULT_ALIGNMENT, MAGIC};

const VERSION: u32 = 3;

/// A metadata value to write.
#[derive(Clone, Debug)]
pub enum Value {
    U32(u32),
    F32(f32),
    Bool(bool),
    Text(String),
    I32s(Vec<i32>),
    Texts(Vec<String>),
}

/// A tensor to come. With one row it is written as a vector.
#[derive(Clone, Debug)]
pub struct TensorEntry {
    pub name: String,
    pub kind: TensorType,
    pub columns: usize,
    pub rows: usize,
    /// If more than one, the rows are those of so many matrices, which make a third dimension.
    pub matrices: usize,
}

impl TensorEntry {
    fn bytes(&self) -> usize {
        self.rows * self.kind.bytes(self.columns)
    }
}

pub struct GgufWriter<W> {
    out: W,
    /// The bytes still owed for each tensor, the current one last, and the padding that follows it.
    owed: Vec<(usize, usize)>,
}

impl<W: Write> GgufWriter<W> {
    /// Writes the header. The bytes of `tensors` must follow, in this order.
    pub fn new(mut out: W, metadata: &[(impl AsRef<str>, Value)], tensors: &[TensorEntry]) -> Result<Self> {
        let mut header = Encoder(MAGIC.to_vec());
        header.word(VERSION).size(tensors.len()).size(metadata.len());
        for (key, value) in metadata {
            header.text(key.as_ref()).value(value);
        }
        let mut offset = 0;
        for tensor in tensors {
            let whole_blocks = tensor.columns.is_multiple_of(tensor.kind.block().0) && tensor.bytes() > 0;
            ensure!(whole_blocks, "the rows of {} are not whole {:?} blocks", tensor.name, tensor.kind);
            header.text(&tensor.name);
            match (tensor.rows, tensor.matrices) {
                (1, _) => header.word(1).size(tensor.columns),
                (rows, 1) => header.word(2).size(tensor.columns).size(rows),
                (rows, matrices) => header.word(3).size(tensor.columns).size(rows / matrices).size(matrices),
            };
            header.word(tensor.kind.id()).size(offset);
            offset += tensor.bytes() + padding(tensor.bytes());
        }
        header.0.resize(header.0.len() + padding(header.0.len()), 0);
        out.write_all(&header.0)?;
        Ok(Self { out, owed: tensors.iter().rev().map(|tensor| (tensor.bytes(), padding(tensor.bytes()))).collect() })
    }

    /// Appends the current tensor's bytes, or some of them.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let (left, padding) = self.owed.last_mut().context("more tensors than the header lists")?;
        *left = left.checked_sub(bytes.len()).context("a tensor is longer than the header says")?;
        self.out.write_all(bytes)?;
        if *left == 0 {
            self.out.write_all(&[0; DEFAULT_ALIGNMENT][..*padding])?;
            self.owed.pop();
        }
        Ok(())
    }

    /// Checks that every tensor is complete, and flushes.
    pub fn finish(mut self) -> Result<W> {
        ensure!(self.owed.is_empty(), "{} tensors are yet to be written", self.owed.len());
        self.out.flush()?;
        Ok(self.out)
    }
}

fn padding(bytes: usize) -> usize {
    bytes.next_multiple_of(DEFAULT_ALIGNMENT) - bytes
}

struct Encoder(Vec<u8>);

impl Encoder {
    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    fn word(&mut self, word: u32) -> &mut Self {
        self.bytes(&word.to_le_bytes())
    }

    fn size(&mut self, size: usize) -> &mut Self {
        self.bytes(&(size as u64).to_le_bytes())
    }

    fn text(&mut self, text: &str) -> &mut Self {
        self.size(text.len()).bytes(text.as_bytes())
    }

    fn array(&mut self, item: ValueType, items: usize) -> &mut Self {
        self.word(ValueType::Array as u32).word(item as u32).size(items)
    }

    fn value(&mut self, value: &Value) -> &mut Self {
        match value {
            Value::U32(number) => self.word(ValueType::Uint32 as u32).word(*number),
            Value::F32(number) => self.word(ValueType::Float32 as u32).word(number.to_bits()),
            Value::Bool(flag) => self.word(ValueType::Bool as u32).bytes(&[u8::from(*flag)]),
            Value::Text(text) => self.word(ValueType::String as u32).text(text),
            Value::I32s(numbers) => {
                numbers.iter().fold(self.array(ValueType::Int32, numbers.len()), |out, &number| out.word(number as u32))
            }
            Value::Texts(texts) => {
                texts.iter().fold(self.array(ValueType::String, texts.len()), |out, text| out.text(text))
            }
        }
    }
}
