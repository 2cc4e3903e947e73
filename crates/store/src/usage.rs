//! The history of what runs have used.

use sqlx::Connection;
use towline_core::{RunId, run::Part};
use towline_protocol::service::Sample;

use crate::{Result, Store};

impl Store {
    pub async fn add_samples(&self, samples: &[(Part, Sample)]) -> Result<()> {
        let mut writer = self.database.writer().await?;
        let mut transaction = writer.begin().await?;
        for (part, sample) in samples {
            let query = sqlx::query("INSERT INTO usage (run, at, record) VALUES ($1, $2, $3)").bind(part.run.as_str());
            query.bind(sample.at).bind(serde_json::to_string(sample)?).execute(&mut *transaction).await?;
        }
        Ok(transaction.commit().await?)
    }

    /// The newest first.
    pub async fn latest_samples(&self, run: RunId, most: u32) -> Result<Vec<Sample>> {
        let query = sqlx::query_scalar("SELECT record FROM usage WHERE run = $1 ORDER BY at DESC LIMIT $2");
        parse(&query.bind(run.as_str()).bind(i64::from(most)).fetch_all(&self.database.readers).await?)
    }

    /// The oldest first. Of a longer history it gives about `most`, spread over all of it.
    pub async fn samples(&self, run: RunId, most: u32) -> Result<Vec<Sample>> {
        let count = sqlx::query_scalar::<_, i64>("SELECT COUNT(*) FROM usage WHERE run = $1").bind(run.as_str());
        let stride = count.fetch_one(&self.database.readers).await? / i64::from(most) + 1;
        let query = sqlx::query_scalar("SELECT record FROM usage WHERE run = $1 AND (at / 5000) % $2 = 0 ORDER BY at");
        parse(&query.bind(run.as_str()).bind(stride).fetch_all(&self.database.readers).await?)
    }
}

fn parse(records: &[String]) -> Result<Vec<Sample>> {
    records.iter().map(|record| Ok(serde_json::from_str(record)?)).collect()
}
