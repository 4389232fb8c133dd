//! Edited copies of GGUF files. This shares no code with the crate, and will write files that the crate must refuse.

use std::fs;
use std::path::{Path, PathBuf};

use crate::harness::Sandbox;

const ALIGNMENT: usize = 32;
const STRING: u32 = 8;
const ARRAY: u32 = 9;

/// A Rust type that has a GGUF counterpart: numbers, `bool`, `&str`, and arrays or a `Vec` of these.
pub trait Encode {
    const TYPE: u32;

    fn encode(&self) -> Vec<u8>;
}

macro_rules! numbers {
    ($($number:ty = $id:literal),*) => {$(
        impl Encode for $number {
            const TYPE: u32 = $id;

            fn encode(&self) -> Vec<u8> {
                self.to_le_bytes().to_vec()
            }
        }
    )*};
}

numbers!(u8 = 0, i8 = 1, u16 = 2, i16 = 3, u32 = 4, i32 = 5, f32 = 6, u64 = 10, i64 = 11, f64 = 12);

impl Encode for bool {
    const TYPE: u32 = 7;

    fn encode(&self) -> Vec<u8> {
        vec![u8::from(*self)]
    }
}

impl Encode for &str {
    const TYPE: u32 = STRING;

    fn encode(&self) -> Vec<u8> {
        [&(self.len() as u64).to_le_bytes(), self.as_bytes()].concat()
    }
}

impl<T: Encode> Encode for Vec<T> {
    const TYPE: u32 = ARRAY;

    fn encode(&self) -> Vec<u8> {
        [T::TYPE.encode(), (self.len() as u64).encode(), self.iter().flat_map(T::encode).collect()].concat()
    }
}

impl<T: Encode + Clone, const N: usize> Encode for [T; N] {
    const TYPE: u32 = ARRAY;

    fn encode(&self) -> Vec<u8> {
        self.to_vec().encode()
    }
}

#[derive(Clone)]
pub struct Tensor {
    pub name: String,
    /// Fastest axis first.
    pub shape: Vec<u64>,
    /// ggml's number for the type: 0 is F32.
    pub kind: u32,
    pub bytes: Vec<u8>,
}

impl Tensor {
    pub fn f32(name: &str, shape: &[u64], values: &[f32]) -> Self {
        Self { name: name.into(), shape: shape.into(), kind: 0, bytes: values.iter().flat_map(f32::encode).collect() }
    }

    /// Cuts F32 values to their upper halves.
    pub fn into_bf16(self) -> Self {
        assert_eq!(self.kind, 0);
        Self { kind: 30, bytes: self.bytes.chunks(4).flat_map(|value| [value[2], value[3]]).collect(), ..self }
    }

    pub fn row_bytes(&self) -> usize {
        let (values, bytes) = match self.kind {
            0 => (1, 4),
            1 | 30 => (1, 2),
            27 => (1, 8),
            2 | 20 => (32, 18),
            3 => (32, 20),
            6 => (32, 22),
            7 => (32, 24),
            8 => (32, 34),
            39 => (32, 17),
            10 => (256, 84),
            11 | 21 => (256, 110),
            12 => (256, 144),
            13 => (256, 176),
            14 => (256, 210),
            16 => (256, 66),
            17 => (256, 74),
            18 => (256, 98),
            19 => (256, 50),
            22 => (256, 82),
            23 => (256, 136),
            29 => (256, 56),
            other => panic!("no block size is listed for type {other}"),
        };
        self.shape[0] as usize / values * bytes
    }

    pub fn byte_count(&self) -> usize {
        self.shape[1..].iter().product::<u64>() as usize * self.row_bytes()
    }

    pub fn copy_row(&mut self, from: usize, to: usize) {
        let row = self.row_bytes();
        self.bytes.copy_within(from * row..(from + 1) * row, to * row);
    }
}

/// A GGUF file in memory: `Patch::of(TARGET).set("qwen35.context_length", 64_u32).save(&sandbox, "short.gguf")`.
#[derive(Clone, Default)]
pub struct Patch {
    /// Each key, with its value's type and bytes.
    metadata: Vec<(String, Vec<u8>)>,
    pub tensors: Vec<Tensor>,
}

impl Patch {
    pub fn of(path: impl AsRef<Path>) -> Self {
        let file = fs::read(path).unwrap();
        let mut reader = Reader { file: &file, at: 8 };
        let (tensors, keys) = (reader.number(8), reader.number(8));
        let metadata = (0..keys).map(|_| (reader.text(), reader.typed_value())).collect();
        let entries: Vec<_> = (0..tensors).map(|_| reader.tensor()).collect();
        let data = &file[reader.at.next_multiple_of(ALIGNMENT)..];
        let tensors = entries
            .into_iter()
            .map(|(tensor, offset)| Tensor { bytes: data[offset..][..tensor.byte_count()].to_vec(), ..tensor });
        Self { metadata, tensors: tensors.collect() }
    }

    /// Replaces or adds a key.
    pub fn set<T: Encode>(&mut self, key: &str, value: T) -> &mut Self {
        self.metadata.retain(|(other, _)| other != key);
        self.metadata.push((key.to_owned(), [T::TYPE.encode(), value.encode()].concat()));
        self
    }

    #[track_caller]
    pub fn remove(&mut self, key: &str) -> &mut Self {
        self.metadata.remove(self.metadata.iter().position(|(other, _)| other == key).expect("no such key"));
        self
    }

    /// Removes every tensor, and each key that does not start with this.
    pub fn keep_only(&mut self, prefix: &str) -> &mut Self {
        self.metadata.retain(|(key, _)| key.starts_with(prefix));
        self.tensors.clear();
        self
    }

    /// Also moves the architecture's keys to the new prefix.
    pub fn rename_architecture(&mut self, name: &str) -> &mut Self {
        let (_, old) = self.metadata.iter().find(|(key, _)| key == "general.architecture").expect("no architecture");
        let old = Reader { file: old, at: 4 }.text();
        for (key, _) in self.metadata.iter_mut().filter(|(key, _)| key.starts_with(&format!("{old}."))) {
            key.replace_range(..old.len(), name);
        }
        self.set("general.architecture", name)
    }

    /// The items of an array of strings.
    #[track_caller]
    pub fn strings(&self, key: &str) -> Vec<String> {
        let (_, value) = self.metadata.iter().find(|(other, _)| other == key).expect("no such key");
        let mut reader = Reader { file: value, at: 8 };
        (0..reader.number(8)).map(|_| reader.text()).collect()
    }

    /// Changes a tensor's name, shape, type or bytes.
    #[track_caller]
    pub fn edit(&mut self, name: &str, change: impl FnOnce(&mut Tensor)) -> &mut Self {
        change(self.tensors.iter_mut().find(|tensor| tensor.name == name).expect("no such tensor"));
        self
    }

    pub fn add(&mut self, tensor: Tensor) -> &mut Self {
        self.tensors.push(tensor);
        self
    }

    /// Removes a tensor.
    #[track_caller]
    pub fn take(&mut self, name: &str) -> Tensor {
        self.tensors.remove(self.tensors.iter().position(|tensor| tensor.name == name).expect("no such tensor"))
    }

    /// Saves three parts, as `llama-gguf-split --no-tensor-first-split` lays them out.
    pub fn save_split(&self, sandbox: &Sandbox) -> Vec<PathBuf> {
        let (mut parts, tensors) = ([self.clone(), Self::default(), Self::default()], self.tensors.len());
        parts[2].tensors = parts[0].tensors.split_off(tensors / 2);
        parts[1].tensors = parts[0].tensors.split_off(0);
        let save = |(number, mut part): (u16, Self)| {
            part.set("split.no", number).set("split.count", 3_u16).set("split.tensors.count", tensors as i32);
            part.save(sandbox, &format!("my-model-{:05}-of-00003.gguf", number + 1))
        };
        (0..).zip(parts).map(save).collect()
    }

    /// All of the file before its tensors' bytes, and the length of the whole, if each tensor takes that much `room`.
    pub fn header(&self, room: fn(&Tensor) -> usize) -> (Vec<u8>, usize) {
        let counts = [self.tensors.len(), self.metadata.len()].map(|count| (count as u64).encode());
        let mut file = [b"GGUF".to_vec(), 3_u32.encode(), counts.concat()].concat();
        for (key, value) in &self.metadata {
            file.extend(key.as_str().encode());
            file.extend(value);
        }
        let mut offset = 0;
        for tensor @ Tensor { name, shape, kind, .. } in &self.tensors {
            file.extend([name.as_str().encode(), (shape.len() as u32).encode()].concat());
            file.extend(shape.iter().flat_map(u64::encode).chain(kind.encode()).chain((offset as u64).encode()));
            offset += room(tensor).next_multiple_of(ALIGNMENT);
        }
        file.resize(file.len().next_multiple_of(ALIGNMENT), 0);
        let length = file.len() + offset;
        (file, length)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let (mut file, _) = self.header(|tensor| tensor.bytes.len());
        for tensor in &self.tensors {
            file.extend(&tensor.bytes);
            file.resize(file.len().next_multiple_of(ALIGNMENT), 0);
        }
        file
    }

    pub fn save(&self, sandbox: &Sandbox, name: &str) -> PathBuf {
        sandbox.write(name, self.to_bytes())
    }
}

struct Reader<'a> {
    file: &'a [u8],
    at: usize,
}

impl Reader<'_> {
    fn take(&mut self, bytes: usize) -> &[u8] {
        self.at += bytes;
        &self.file[self.at - bytes..self.at]
    }

    fn number(&mut self, bytes: usize) -> usize {
        self.take(bytes).iter().rfold(0, |number, &byte| number << 8 | usize::from(byte))
    }

    fn text(&mut self) -> String {
        let length = self.number(8);
        String::from_utf8(self.take(length).to_vec()).unwrap()
    }

    fn typed_value(&mut self) -> Vec<u8> {
        let start = self.at;
        let kind = self.number(4);
        self.skip(kind as u32);
        self.file[start..self.at].to_vec()
    }

    fn skip(&mut self, kind: u32) {
        let bytes = match kind {
            0 | 1 | 7 => 1,
            2 | 3 => 2,
            4..=6 => 4,
            STRING => self.number(8),
            ARRAY => {
                let item = self.number(4) as u32;
                return (0..self.number(8)).for_each(|_| self.skip(item));
            }
            _ => 8,
        };
        self.at += bytes;
    }

    /// A tensor without its bytes, and their offset.
    fn tensor(&mut self) -> (Tensor, usize) {
        let name = self.text();
        let shape = (0..self.number(4)).map(|_| self.number(8) as u64).collect();
        (Tensor { name, shape, kind: self.number(4) as u32, bytes: Vec::new() }, self.number(8))
    }
}
