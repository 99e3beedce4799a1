"""The agent branch: a language-model policy that learns to audit transactions by reward."""
