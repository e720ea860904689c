//! Markup in which every value is escaped, unless it is markup itself.

/// Markup that is safe to put in the page.
#[derive(Debug, Default)]
pub(crate) struct Html(String);

/// Like `format!`, with each argument escaped. Going through `concat!` forbids `{name}`, which would pass unescaped.
macro_rules! html {
    ($template:literal $(, $value:expr)* $(,)?) => {
        $crate::html::Html::from_template(format!(concat!($template) $(, $crate::html::Html::from($value).into_string())*))
    };
}
pub(crate) use html;

impl Html {
    pub(crate) fn constant(markup: &'static str) -> Self {
        Self(markup.into())
    }

    /// For `html!` alone.
    pub(crate) fn from_template(markup: String) -> Self {
        Self(markup)
    }

    pub(crate) fn into_string(self) -> String {
        self.0
    }
}

impl<T: std::fmt::Display> From<T> for Html {
    fn from(value: T) -> Self {
        let mut escaped = String::new();
        for letter in value.to_string().chars() {
            match letter {
                '&' => escaped.push_str("&amp;"),
                '<' => escaped.push_str("&lt;"),
                '>' => escaped.push_str("&gt;"),
                '"' => escaped.push_str("&quot;"),
                '\'' => escaped.push_str("&#39;"),
                // These would turn round the text that follows them.
                '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => escaped.push(char::REPLACEMENT_CHARACTER),
                _ if letter.is_control() => escaped.push(' '),
                _ => escaped.push(letter),
            }
        }
        Self(escaped)
    }
}

impl FromIterator<Html> for Html {
    fn from_iter<I: IntoIterator<Item = Html>>(parts: I) -> Self {
        Self(parts.into_iter().map(Self::into_string).collect())
    }
}
