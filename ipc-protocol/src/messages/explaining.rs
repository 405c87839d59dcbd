//! Where single requests' tokens came from. No message here has a token or a key.

use serde::{Deserialize, Serialize};

use super::Call;

messages! {
    /// Asks about the latest requests.
    Explain -> Explained {
        /// Only those with this id.
        pub id: Option<String>,
        /// The most to answer with.
        pub count: u32,
    }
    /// The reply to `Explain`.
    Explained {
        /// The oldest first.
        pub requests: Vec<Explanation>,
    }
}

/// What an engine knows of a request once its first token is out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Account {
    /// As the engine's user gave it.
    pub id: String,
    /// Those of its lookups.
    pub pins: Vec<String>,
    /// Empty for none.
    pub tenant: String,
    /// All the tokens of its prompt.
    pub prompt_tokens: u64,
    /// Those that the engine's own cache had.
    pub engine_tokens: u64,
    /// Those that were loaded from the sidecar.
    pub loaded_tokens: u64,
    /// Of those, how many each tier had to supply.
    pub tier_tokens: Vec<u64>,
    /// Why the rest was computed, unless it is the lookup that knows.
    pub reason: Option<String>,
    /// How long each part took.
    pub seconds: Phases,
    /// What computing a token costs this engine, if it has found that out.
    pub seconds_per_token: Option<f64>,
}

/// The parts of the time to a request's first token. Each is nil unless it is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Phases {
    /// All that is none of the others, such as waiting for the engine's blocks.
    pub queue: Option<f64>,
    /// With any fetching from tiers.
    pub lookup: Option<f64>,
    /// From the pool into the engine.
    pub load: Option<f64>,
    /// The rest of the prompt.
    pub compute: Option<f64>,
}

/// One request. What only its engine knows is nil if that engine gives no accounts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Explanation {
    /// That of its account, or else its lookup's pin.
    pub id: String,
    /// The model's name.
    pub model: String,
    /// Empty for none.
    pub tenant: String,
    /// How long ago the sidecar heard of it.
    pub age_seconds: f64,
    /// The tokens of its prompt, or else those that its lookup asked for.
    pub prompt_tokens: u64,
    /// Those that the engine's own cache had.
    pub engine_tokens: Option<u64>,
    /// Those that the pool had.
    pub pool_tokens: u64,
    /// Those that came from tiers, by the tier's name.
    pub tier_tokens: Vec<(String, u64)>,
    /// The rest.
    pub computed_tokens: u64,
    /// Why there is a rest.
    pub reason: Option<String>,
    /// How long each part took.
    pub seconds: Phases,
}
