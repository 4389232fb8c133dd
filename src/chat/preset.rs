//! What a model brings to each of its conversations, as the Modelfile of one of Ollama's does.

use std::borrow::Cow;

use super::conversation::{Conversation, Message, Role};

#[derive(Clone, Debug, Default)]
pub struct Preset {
    /// The system message of a conversation that has none of its own.
    pub system: Option<String>,
    /// These turns come between the system message and the conversation's own turns.
    pub messages: Vec<Message>,
    /// The stop strings of a request that has none of its own.
    pub stop: Vec<String>,
}

impl Preset {
    pub(super) fn apply<'a>(&self, conversation: &'a Conversation) -> Cow<'a, Conversation> {
        let instructions = conversation.messages.iter().take_while(|message| message.role.instructs()).count();
        let system = self.system.iter().filter(|_| instructions == 0).map(|text| Message::new(Role::System, text));
        let added = Vec::from_iter(system.chain(self.messages.iter().cloned()));
        let mut whole = Cow::Borrowed(conversation);
        if !added.is_empty() {
            whole.to_mut().messages.splice(instructions..instructions, added);
        }
        whole
    }
}
