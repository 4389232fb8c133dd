//! Gives the bare values of Qwen's tags their types, by the tool's whole schema.

use serde_json::{Map, Value};

use super::mend::{CONSTANTS, Mender};
use crate::chat::Tool;
use crate::chat::schema::{Branch, Kinds, Schema};

static ANYTHING: Value = Value::Bool(true);

/// What a tool says of its parameters.
pub struct Parameters<'a> {
    root: &'a Value,
    schema: Schema<'a>,
    /// The forms that the arguments may have. There is at least one.
    forms: Vec<Branch<'a>>,
}

impl<'a> Parameters<'a> {
    /// An unknown tool, or one whose schema cannot be followed, takes anything.
    pub fn of(tool: Option<&'a Tool>) -> Self {
        let root = tool.and_then(Tool::parameters).unwrap_or(&ANYTHING);
        let schema = Schema::new(root);
        let forms = schema.branches(&[root]).ok().filter(|forms| !forms.is_empty());
        Self { root, schema, forms: forms.unwrap_or_else(|| vec![Branch::default()]) }
    }

    pub fn lists(&self, name: &str) -> bool {
        self.forms.iter().flat_map(Branch::properties).any(|listed| listed == name)
    }

    /// Whether the tool lists a parameter, or leaves their names open by listing none.
    pub fn expects(&self, name: &str) -> bool {
        self.lists(name) || self.forms.iter().flat_map(Branch::properties).next().is_none()
    }

    /// Whether the type of one argument can depend on the others.
    pub fn has_several_forms(&self) -> bool {
        self.forms.len() > 1
    }

    /// The types of a parameter in the first form.
    pub fn kinds(&self, name: &str) -> Kinds {
        self.kinds_of(&self.forms[0].property(name, &self.schema))
    }

    fn kinds_of(&self, schemas: &[&'a Value]) -> Kinds {
        self.schema.branches(schemas).map_or(Kinds::ALL, |branches| branches.iter().map(Branch::kinds).collect())
    }

    /// The JSON text of an argument in the first form.
    pub fn typed(&self, name: &str, text: &str) -> String {
        self.typed_in(&self.forms[0], name, text).0
    }

    /// The JSON texts of all arguments, in the first form that makes them valid, or else in the one that suits most.
    pub fn all_typed(&self, written: &[(String, String)]) -> Vec<String> {
        let mut best = (0, Vec::new());
        for form in &self.forms {
            let typed = written.iter().map(|(name, text)| self.typed_in(form, name, text));
            let (texts, values): (Vec<_>, Vec<_>) = typed.unzip();
            let arguments = Map::from_iter(written.iter().map(|(name, _)| name.clone()).zip(values));
            let suits =
                |(name, value): &(&String, &Value)| self.schema.accepts(&form.property(name, &self.schema), value);
            let score = 1 + arguments.iter().filter(suits).count();
            if self.schema.accepts(&[self.root], &arguments.into()) {
                return texts;
            }
            if score > best.0 {
                best = (score, texts);
            }
        }
        best.1
    }

    /// A template writes a string bare and anything else as JSON, or as Python's constants. Text that is valid both ways
    /// is taken for the other value. Text that is valid neither way is passed on, so that the tool can say what is wrong.
    fn typed_in(&self, form: &Branch<'a>, name: &str, text: &str) -> (String, Value) {
        let schemas = form.property(name, &self.schema);
        let (kinds, string) = (self.kinds_of(&schemas), Value::from(text));
        // Inside the brackets it is as deep as it will be among the arguments.
        let parse =
            |json: String| serde_json::from_str(&format!("[{json}]")).ok().map(|[value]: [Value; 1]| (json, value));
        let other = Mender::mend(text).and_then(parse).filter(|(json, value)| {
            if !kinds.has(Kinds::STRING) {
                return kinds != Kinds::NONE;
            }
            let is_as_written = json == text || CONSTANTS.iter().any(|(written, _)| *written == text);
            let is_valid = || is_as_written && self.schema.accepts(&schemas, value);
            !value.is_string() && kinds.has(Kinds::of(value)) && (is_valid() || !self.schema.accepts(&schemas, &string))
        });
        other.unwrap_or_else(|| (string.to_string(), string))
    }
}

/// Whether a value that begins so is sure to be a string, and can be passed on as it comes.
pub fn is_surely_string(kinds: Kinds, start: &str) -> bool {
    let kind_of = |json: &str| if json == "null" { Kinds::NULL } else { Kinds::BOOLEAN };
    let may_be_other = match start.bytes().next() {
        None => kinds != Kinds::STRING,
        Some(b'{') => kinds.has(Kinds::OBJECT),
        Some(b'[') => kinds.has(Kinds::ARRAY),
        Some(b'-' | b'0'..=b'9') => {
            kinds.has(Kinds::NUMBER) && start.bytes().all(|byte| b"0123456789+-.eE".contains(&byte))
        }
        Some(_) => CONSTANTS.iter().any(|(written, json)| written.starts_with(start) && kinds.has(kind_of(json))),
    };
    kinds.has(Kinds::STRING) && !may_be_other
}
