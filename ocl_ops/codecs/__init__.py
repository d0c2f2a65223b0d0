"""Images, clips and masks in the compact forms that they keep until they are rendered."""
