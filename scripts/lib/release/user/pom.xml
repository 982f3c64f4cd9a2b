<?xml version="1.0" encoding="UTF-8"?>
<!-- A user's project, beside the Maven repository that it has unpacked from a release. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>

  <groupId>example</groupId>
  <artifactId>watch</artifactId>
  <version>1</version>

  <repositories>
    <repository>
      <id>podherd</id>
      <url>file://${project.basedir}/podherd-${podherd.version}-maven</url>
    </repository>
  </repositories>

  <dependencies>
    <dependency>
      <groupId>dev.podherd</groupId>
      <artifactId>podherd-client</artifactId>
      <version>${podherd.version}</version>
    </dependency>
  </dependencies>

  <build>
    <plugins>
      <plugin>
        <artifactId>maven-dependency-plugin</artifactId>
        <version>3.8.1</version>
      </plugin>
    </plugins>
  </build>
</project>
