"""Operations on stored sessions: freezing, merging, editing, retention, archiving and verification."""
